# A template for your own images: mhui run own -p datasets PATH
name: own
datasets: [./images]
backbones: [googlenet]
methods: [mhui, mc_dropout, dpn, rkl, dsui]
seeds: [0]

image_size: 32
calibration_images: auto
test_images: all
ood_datasets: synthetic

pretrained: false
width: 0.5
stem_strides: {googlenet: 2}

epochs: 15
images_per_epoch: all
batch_size: 64
optimizer: adamw
learning_rate: 2e-3
weight_decay: 0.05
schedule: smooth_one_cycle
cycle_fraction: 0.9
# With the usual weight of 1, DPN's KL terms dominate the cross-entropy for several epochs.
method_options: {dpn: {cross_entropy_weight: 10}}

head_units: 128
head_epochs: 30
