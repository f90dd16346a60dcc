# Each layer of the second half first adds its mirror's output, with a trained weight.
kind: unet
