# A small attacks.yaml with no download: few images and short attacks, so the figures are rough.
kind: attacks
name: attacks-quick
datasets: [cifar10-sample]
backbones: [resnet18]
pretrained: true
# robust is the bundled detector, and the others are fitted.
detectors:
  [robust, mhui, softmax, multi_mahalanobis, gram, feature_squeezing, mahalanobis_regression]
pretrained_detector: true

train_images: 1000
calibration_images: 200
test_images: 50

pixel_epsilons: [2/255, 8/255]
attack_options:
  pgd: {steps: 10}
  apgd: {steps: 10}
  cw: {searches: 1}
  square: {queries: 200}
postprocessing: [lossless, jpeg_90]
corruptions: [noise_8, jpeg_90, webp, blur_1, shrunk]

adaptive_epsilons: [2/255, 4/255, 8/255]
adaptive_images: 10
adaptive_steps: 10
adaptive_restarts: 1
adaptive_queries: 30
