"""Data preparation: read a source, validate it, split it, and write the prepared dataset."""

import logging

from PIL import Image

from steadfit.runtime.images.decoding import MAX_PIXELS

# Only steadfit's commands and stages import this package, so it may configure Pillow globally.
Image.MAX_IMAGE_PIXELS = MAX_PIXELS
logging.getLogger("PIL.TiffImagePlugin").setLevel(logging.CRITICAL)  # our errors report the cause
logging.getLogger("imagecodecs").setLevel(logging.ERROR)  # it warns about every interlaced PNG
