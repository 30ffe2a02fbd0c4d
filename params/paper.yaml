# The paper's sizes and recipe: Tables 1 to 3 and every panel of Figs. 2 and 3. It needs GPUs.
name: paper
datasets: [cifar10, svhn]
backbones: [googlenet, resnet18]
methods: [mhui, mc_dropout, dpn, rkl, dsui]
seeds: [0, 1, 2, 3, 4]
exclude:
  - {dataset: svhn, backbone: resnet18}

calibration_images: 2000
test_images: all
ood_datasets: {cifar10: cifar100, svhn: cifar10}

pretrained: false
width: 1.0
stem_strides: {googlenet: 1}

epochs: 100
images_per_epoch: all
batch_size: 256
optimizer: adam
learning_rate: 7.5e-4
weight_decay: 5e-4
schedule: one_cycle
cycle_fraction: 0.7

head_units: 1024
head_epochs: 50
