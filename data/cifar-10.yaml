name: cifar-10
credit: Alex Krizhevsky, Vinod Nair and Geoffrey Hinton
public: true
mirrors:
  - https://www.cs.toronto.edu/~kriz/
files:  # the checksum is from torchvision
  cifar-10-python.tar.gz: md5:c58f30108f718f92721af3b95e74349a
safe_augmentations: [flip]
