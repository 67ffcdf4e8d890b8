"""Tiny versions of the two architectures that `auto` uses. Test projects get a copy of this file.

timm registers a model under its function's name. Stored fixtures contain these names.
"""

from timm.models import convnext, register_model, vision_transformer


@register_model
def tiny_dinov2(pretrained=False, **kwargs):
    model_args = {"embed_dim": 128, "depth": 3, "num_heads": 2, "mlp_ratio": 1, "img_size": 70}
    return vision_transformer.vit_small_patch14_dinov2(pretrained, **model_args | kwargs)


@register_model
def tiny_convnext(pretrained=False, **kwargs):
    model_args = {"depths": (1, 1, 2, 1), "dims": (8, 16, 16, 32)}
    return convnext.convnext_tiny(pretrained, **model_args | kwargs)
