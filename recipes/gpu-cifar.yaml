# widenet for CIFAR-10 on a GPU, with six test-time views.
model: widenet
lr: 0.02
batch_size: 1000
epochs: 9
momentum: 0.7
weight_decay: 0.5
label_smoothing: 0.2
drop_last: true
val_every: 1000
tta: mirror_shift
augment: {flip: true, shift: 2}
