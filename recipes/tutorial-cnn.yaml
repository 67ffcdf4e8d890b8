# The classic Fashion-MNIST tutorial: cnn, Adam, 10 epochs.
model: cnn
batch_size: 100
epochs: 10
optimizer: adam
scheduler: constant
label_smoothing: 0
augment: {flip: false, shift: 0}
