# widenet for Fashion-MNIST on a GPU.
model: widenet
batch_size: 512
epochs: 40
label_smoothing: 0.2
drop_last: true
val_every: 1050
tta: mirror_shift
augment: {flip: true, shift: 1, erase: 0.5}
