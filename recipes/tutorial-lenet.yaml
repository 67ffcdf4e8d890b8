# The classic CIFAR-10 tutorial: lenet, SGD, batches of 4.
model: lenet
lr: 0.001
batch_size: 4
epochs: 5
optimizer: sgd
scheduler: constant
label_smoothing: 0
augment: {flip: false, shift: 0}
normalize: {method: fixed}
