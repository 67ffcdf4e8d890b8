# Change a key here, or for one run: dvc exp run -S lr=0.001 -S augment.shift=2
# `auto` is resolved from the data and the model, and the stage prints its value. See docs/params.md.

model: auto                 # convnet, widenet, cnn, lenet, mlp, linear, clsnet, timm/NAME, torchvision/NAME, custom.MODULE:function
effort: normal              # preset for photos, trading time for accuracy: low, normal or high
lr: 0.01                    # peak learning rate
epochs: auto                # passes over the train split
batch_size: auto            # global batch size, over all processes
seed: 0                     # for initialization, shuffling and augmentation; never the splits

data:
  source: data/fashion-mnist.yaml  # a descriptor, or your directory, archive, pixel table or .npz
  image_size: auto          # an edge length, or [height, width]; auto keeps the training images' size, up to 224
  group: none               # a column, or a regex on the path; each group stays in one split
  task: auto                # class, tags (multilabel) or number (regression)
  label_column: auto        # the label table's target column: a header, or a 1-based number
  channels: auto            # 1 for grayscale, 3 for color
  resize: stretch           # stretch, crop (center) or pad (with black)
  val_fraction: 0.1         # split off from train if the source has no val; 0 for none
  test_fraction: auto       # likewise for test; auto is 0.1, or none if that would be too few images
  split_seed: 0             # determines an image's split, together with its content hash
  skip_unreadable: false    # skip corrupt images instead of stopping
  # If a source is ambiguous, extract stops and says which of these to set.
  table: auto               # the label tables to read, or none
  file_column: auto         # their column of file names
  split_column: auto        # their column of splits, or none
  label_pattern: none       # a regex whose first capture group extracts the label from the path
  encoding: utf-8           # for text without a byte-order mark, and for file names in a zip
  class_names: []           # for labels that are codes: [healthy, rust], or {1: healthy, 4: rust}
  exclude: []               # files and directories to exclude, as glob patterns such as masks/*

finetune: auto              # for a pretrained backbone: head keeps it frozen, full trains it too
activation: auto            # relu, leaky_relu, gelu, silu, tanh or sigmoid
dropout: 0                  # dropout probability before the head
init: default               # default or xavier
pretrained: true            # for timm and torchvision models: start from their published weights
input_size: auto            # edge length that the model itself resizes its input to
penalty: auto               # L2 strength of a pretrained backbone's head; auto cross-validates it
backbone_lr: auto           # learning rate of the pretrained layers, with finetune: full

max_steps: none             # train for this many steps, instead of epochs
optimizer: muon             # muon, adamw, adam, sgd, rmsprop, adagrad, adadelta or adamax
momentum: auto              # also Adam's first beta
weight_decay: auto          # auto is nonzero with muon and adamw, and 0 with the others
scheduler: linear           # linear, cosine, step or constant
warmup: 0.05                # fraction of the steps over which linear and cosine warm up to lr
step_size: 2                # for step: epochs between decays
gamma: 0.1                  # for step: the factor of each decay
loss: auto                  # cross_entropy, mse, mae or custom.MODULE:function; auto is mse for regression
label_smoothing: 0.1        # fraction of each label distributed over all classes
shuffle: true               # reshuffle every epoch
drop_last: false            # drop each epoch's last, incomplete batch
sampling: uniform           # uniform, or balanced to sample every class equally often
val_every: none             # validate every N steps instead of every epoch
tta: auto                   # test-time augmentation: none, mirror or mirror_shift

augment:
  flip: auto                # horizontal flip: true, false, or marked, which is safe for any label
  shift: auto               # maximum shift in pixels; auto shifts slightly in long runs
  rotation: 0               # maximum rotation in degrees
  shear: 0                  # maximum shear in degrees
  crop: 0                   # random resized crop: the maximum fraction of the area to remove
  jitter: 0                 # maximum relative change in brightness, contrast and saturation
  erase: 0                  # probability of erasing a random box
  plain_epochs: auto        # final epochs in which, of the above, only flips apply
  custom: none              # your own batch augmentation, custom.MODULE:function
  custom_args: {}           # its keyword arguments

portable: false             # true gives bit-identical outputs on any x86-64 Linux machine with AVX2
device: auto                # cpu, cuda or mps
precision: auto             # float32, bfloat16, or int8 for auto's frozen backbones; auto selects the fastest
threads: auto               # CPU threads per process
nproc: 1                    # processes on this machine, for embed and train
compile: false              # torch.compile: slow startup, then faster steps on a GPU
cuda_graph: auto            # replay each GPU step as one graph; auto is on unless custom/ code runs in it

# These change no result, so changing them re-runs nothing.
weights_folder: none        # a directory with the weights of auto's backbones, instead of the Hugging Face Hub
num_workers: auto           # workers that decode in extract, and prefetch in train
in_memory: auto             # keep the train split on the device, or read it from the memory-mapped file
tensorboard: true           # log to runs/
checkpoint_seconds: 8       # interval between checkpoints

# Lists and mappings come last, since `dvc exp run -S` drops the comments beside them.
normalize:
  method: auto              # dataset, fixed or none; auto is a pretrained model's own, else dataset
  mean: [0.5]               # for fixed, on the 0-1 scale: one value, or one per channel
  std: [0.5]                # likewise
widths: auto                # layer widths of mlp, convnet or widenet, such as [512, 512]
model_args: {}              # keyword arguments of a custom, timm or torchvision model
loss_args: {}               # keyword arguments of a custom loss
miss_cost: {}               # such as {crack: 20}: the cost of missing a class or tag, where other errors cost 1
export: [onnx]              # an empty list disables the export stage
