# CDiT-L/2 with the paper's recipe. Point the datasets at your copies, and delete those that you do not have.
run_name: cdit_l
results_dir: logs

model: CDiT-L/2
image_size: 224
context_size: 4

batch_size: 16
num_workers: 4
lr: 8e-5
grad_clip_val: 10.0

distance: { min_dist_cat: -64, max_dist_cat: 64 }
len_traj_pred: 64
datasets:
  recon: { data_folder: data/recon, train: data_splits/recon/train, test: data_splits/recon/test }
  tartan_drive: { data_folder: data/tartan, train: data_splits/tartan_drive/train, test: data_splits/tartan_drive/test }
  sacson: { data_folder: data/sacson, train: data_splits/sacson/train, test: data_splits/sacson/test }
  scand: { data_folder: data/scand, train: data_splits/scand/train, test: data_splits/scand/test }
