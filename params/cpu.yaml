# Compact networks trained from scratch on the full data: hours on a laptop.
name: cpu
datasets: [cifar10, svhn]
backbones: [googlenet, resnet18]
methods: [mhui, mc_dropout, dpn, rkl, dsui]
seeds: [0, 1, 2]
exclude:
  - {dataset: svhn, backbone: resnet18}
  # Three seeds only for MH-UI and RKL on CIFAR-10 with GoogLeNet.
  - {seed: [1, 2], dataset: svhn}
  - {seed: [1, 2], backbone: resnet18}
  - {seed: [1, 2], method: [mc_dropout, dpn, dsui]}

calibration_images: 2000
test_images: 2000
ood_datasets: {cifar10: cifar100, svhn: cifar10}

pretrained: false
width: 0.5
stem_strides: {googlenet: 2}

# The paper's recipe needs its 100 epochs; this one converges in few.
epochs: 15
images_per_epoch: 48000  # all of CIFAR-10, and as many steps on SVHN
batch_size: 128
optimizer: adamw
learning_rate: 4e-3
weight_decay: 0.05
schedule: smooth_one_cycle
cycle_fraction: 0.9
# With the usual weight of 1, DPN's KL terms dominate the cross-entropy for several epochs.
method_options: {dpn: {cross_entropy_weight: 10}}

head_units: 128
head_epochs: 30

controls: [noise, fgsm_heads, pgd, fgsm_transfer]
