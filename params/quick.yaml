# A few minutes on two cores, with no download. Every method starts from the bundled GoogLeNet.
name: quick
datasets: [cifar10-sample]
backbones: [googlenet]
methods: [mhui, mc_dropout, dpn, rkl, dsui]
seeds: [0]

calibration_images: 1000
test_images: 500
ood_datasets: synthetic

pretrained: true
width: 0.5
stem_strides: {googlenet: 2}

# Fine-tunes the four other methods. MH-UI's backbone is the bundled one as it is.
epochs: 2
images_per_epoch: 1792
batch_size: 64
optimizer: adamw
learning_rate: 1e-3
weight_decay: 0.05
schedule: smooth_one_cycle
cycle_fraction: 0.9

head_units: 128
head_epochs: 30
