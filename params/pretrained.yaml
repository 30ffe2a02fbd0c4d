# Trains the networks that the package bundles; `python -m scripts.bundle` then packs them.
name: pretrained
datasets: [cifar10]
backbones: [googlenet, resnet18]
methods: [mhui]
seeds: [0]
threads: 1

calibration_images: 2000
test_images: 1000
ood_datasets: {}

pretrained: false
width: 0.5
stem_strides: {googlenet: 2}

epochs: 25
images_per_epoch: all
batch_size: 128
optimizer: adamw
learning_rate: 4e-3
weight_decay: 0.05
schedule: smooth_one_cycle
cycle_fraction: 0.9

head_units: 128
head_epochs: 30
