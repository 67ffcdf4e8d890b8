name: cifar-100
credit: Alex Krizhevsky, Vinod Nair and Geoffrey Hinton
public: true
mirrors:
  - https://www.cs.toronto.edu/~kriz/
files:  # the checksum is from torchvision
  cifar-100-python.tar.gz: md5:eb9058c3a382ffc7106e4002c42a8d85
safe_augmentations: [flip]
