# What a config's own keys are laid over.
results_dir: logs
objective: epsilon
tokenizer: sd-vae
image_size: 224
context_size: 4
precision: auto

distance: { min_dist_cat: -64, max_dist_cat: 64 }
len_traj_pred: 64
normalize: true
num_workers: 2

lr: 1e-4
lr_schedule: { shape: constant, warmup_steps: 0, steps: ~, final_ratio: 0 }
adamw: { betas: [0.9, 0.999], eps: 1e-8, weight_decay: 0 }
grad_clip_val: 0
ema: { decay: 0.9999, warmup: true }
seed: 0

epochs: 300
log_every: 100
ckpt_every: 2000
checkpoints: { keep_last: 3, keep_every: ~ }
eval_every: 5000
eval: { samples: 64, seed: 0, sampler: ~, sampler_steps: ~, metrics: [perceptual, psnr], weights_dir: ~ }
eval_datasets: {}
timeouts: { join: 300, silence: 30, stall: 600 }
