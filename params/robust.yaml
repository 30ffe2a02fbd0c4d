# Fine-tunes the bundled ResNet-18 into the robust network of the bundled detectors.
# `python -m scripts.bundle robust` packs it.
name: robust
datasets: [cifar10]
backbones: [resnet18]
methods: [adversarial_training]
seeds: [0]
threads: 1

calibration_images: 1000
test_images: 1000
ood_datasets: {}

pretrained: true
width: 0.5
stem_strides: {}

epochs: 3
images_per_epoch: 16000
batch_size: 64
optimizer: adamw
learning_rate: 1e-3
weight_decay: 0.05
schedule: smooth_one_cycle
cycle_fraction: 0.9
method_options: {adversarial_training: {eps: 0.02, steps: 1}}

head_units: 128
head_epochs: 30
