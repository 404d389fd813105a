# A small model that learns a generated room in a few minutes, with no download.
run_name: quickstart
results_dir: logs

model: { depth: 4, width: 128, heads: 4, patch: 4 }
objective: flow
tokenizer: pixels
image_size: 32
context_size: 1

datasets:
  room:
    synth: { trajectories: 100, frames: 80 }
    goals_per_obs: 2
distance: { min_dist_cat: -4, max_dist_cat: 4 }
len_traj_pred: 4

batch_size: 8
lr: 2e-3
lr_schedule: { shape: cosine, warmup_steps: 100, steps: 3400 }
adamw: { betas: [0.9, 0.95] }
grad_clip_val: 1.0
max_steps: 3400

log_every: 250
eval: { samples: 128 }
