# Every detector against stronger attacks, on both bundled networks. Downloads CIFAR-10.
kind: attacks
name: attacks
datasets: [cifar10]
backbones: [resnet18, googlenet]
pretrained: true
seeds: [0]

# mhui is the bundled classifier, which every detector reads. rkl_adversarial fine-tunes a copy.
methods: [mhui, rkl_adversarial]
exclude: {backbone: googlenet, method: rkl_adversarial}
epochs: 1
batch_size: 64
optimizer: adamw
learning_rate: 0.0005
weight_decay: 0.05
schedule: smooth_one_cycle
cycle_fraction: 0.9
rkl_test_images: 100

detectors:
  - robust
  - attack_head
  - mhui
  - softmax
  - multi_mahalanobis
  - gram
  - feature_squeezing
  - mahalanobis_regression
# robust is the bundled detector, and the others are fitted.
pretrained_detector: true
false_alarm_rate: 0.05
train_images: 10000
calibration_images: 1000
test_images: 1000

attacks: [fgsm, pgd, pgd_transfer, apgd, cw, deepfool, square]
pixel_epsilons: [2/255, 4/255, 8/255]
attack_epsilons:
  pgd_transfer: [4/255, 8/255]
  apgd: [2/255, 8/255]
  square: [8/255]
attack_options:
  pgd: {steps: 20}
  apgd: {steps: 30}
  cw: {steps: 40, searches: 3, confidence: 0.5}
  deepfool: {overshoot: 0.5}
  square: {queries: 1000}
postprocessing: [lossless, jpeg_100, jpeg_95, jpeg_90, jpeg_75, webp, avif]

adaptive_detectors: [robust, attack_head, mhui]
# The robust detector gets all five attacks. These two suffice to evade the others.
adaptive_attacks:
  attack_head: [selective_pgd, joint_apgd]
  mhui: [selective_pgd, joint_apgd]
adaptive_epsilons: [2/255, 4/255, 8/255]
adaptive_images: 500
adaptive_steps: 20
adaptive_restarts: 2
adaptive_queries: 250
