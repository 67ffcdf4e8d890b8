# A wider convnet for more epochs, with flips, shifts and erasing.
model: convnet
widths: [32, 64, 64, 96, 128, 128]
batch_size: 256
epochs: 21
lr: 0.015
label_smoothing: 0.05
val_every: 1477
tta: mirror_shift
augment: {flip: true, shift: 1, erase: 0.25, plain_epochs: 3}
