# The committed version: attacks.yaml on one network and fewer images, in an hour of CPU time.
kind: attacks
name: attacks
datasets: [cifar10]
backbones: [resnet18]
pretrained: true
seeds: [0]
threads: 1

# robust is the bundled detector, and the others are fitted on as many images as it was.
detectors:
  [robust, mhui, softmax, multi_mahalanobis, gram, feature_squeezing, mahalanobis_regression]
pretrained_detector: true
false_alarm_rate: 0.05
train_images: 5000
calibration_images: 1000
test_images: 150

attacks: [fgsm, pgd, pgd_transfer, cw, deepfool, square]
pixel_epsilons: [4/255, 8/255]
attack_epsilons:
  pgd: [2/255, 4/255, 8/255]
  pgd_transfer: [8/255]
  square: [8/255]
attack_options:
  pgd: {steps: 20}
  cw: {steps: 40, searches: 3, confidence: 0.5}
  deepfool: {overshoot: 0.5}
  square: {queries: 1000}
postprocessing: [lossless, jpeg_95, jpeg_75, webp, avif]

adaptive_detectors: [robust]
adaptive_epsilons: [2/255, 4/255, 8/255]
adaptive_images: 50
adaptive_steps: 20
adaptive_restarts: 2
adaptive_queries: 50
