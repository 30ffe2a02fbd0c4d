# The examples in plugins/my_extensions.py: a few minutes, with no download.
name: plugins
plugins: [plugins/my_extensions.py]
datasets: [cifar10-sample]
backbones: [plainnet]
methods: [mhui, smoothing]
seeds: [0]

calibration_images: 500
test_images: 500
ood_datasets: synthetic

pretrained: false
width: 0.5
stem_strides: {}

epochs: 8
images_per_epoch: all
batch_size: 64
optimizer: adamw
learning_rate: 1e-2
weight_decay: 0.05
schedule: smooth_one_cycle
cycle_fraction: 0.9

head_units: 64
head_epochs: 10

controls: [noise, half_fgsm]
