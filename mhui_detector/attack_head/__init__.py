"""The attack head: a network that is trained to classify images as clean or adversarial."""
