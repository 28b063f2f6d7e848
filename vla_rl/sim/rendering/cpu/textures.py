"""A model's textures with their mipmaps, in one array of texels. A texel is a uint32 whose bytes are RGBA."""

from typing import Any, NamedTuple

import mujoco
import numpy as np
from PIL import Image

from vla_rl.sim.rendering.cpu.jit import kernel

# The mipmaps of a cube's faces lie `face_stride` apart, which is 0 if all its faces have one image.
TEXTURE = np.dtype([(name, np.int32) for name in ("offset", "width", "height", "last_level", "face_stride", "is_cube")])
WHITE = -1  # the number of a texture for what has none, as in the model


class Textures(NamedTuple):
    textures: np.ndarray  # of `TEXTURE`, numbered as in the model
    texels: np.ndarray


@kernel
def level_offset(texel_count: Any, level: Any) -> Any:
    """Return where a level begins in the mipmap of an image. The gaps that this leaves spare the sampler a table."""
    room = np.int32(2 * texel_count)
    return np.int32(room - (room >> level))


def load_textures(model: Any) -> Textures:
    images = [_read_faces(model, index) for index in range(model.ntex)]
    images.append(np.full((1, 1, 1, 4), 255, np.uint8))
    cubes = [*(model.tex_type != mujoco.mjtTexture.mjTEXTURE_2D), False]
    textures = np.zeros(len(images), TEXTURE)
    texels = np.zeros(sum(2 * faces[..., 0].size for faces in images), np.uint32)

    offset = 0
    for index, faces in enumerate(images):
        face_count, height, width, _ = faces.shape
        room = 2 * height * width
        last_level = max(height, width).bit_length() - 1
        textures[index] = (offset, width, height, last_level, room if face_count > 1 else 0, cubes[index])
        for face in faces:
            _store_mipmap(face, last_level, texels[offset:])
            offset += room
    return Textures(textures, texels)


def _read_faces(model: Any, index: int) -> np.ndarray:
    """Return a texture's one or six images, [faces, height, width, channels]."""
    height, width, channels = model.tex_height[index], model.tex_width[index], model.tex_nchannel[index]
    values = model.tex_data[model.tex_adr[index] :][: int(height) * int(width) * int(channels)]
    if model.tex_type[index] != mujoco.mjtTexture.mjTEXTURE_2D:
        return values.reshape(-1, width, width, channels)
    if model.tex_colorspace[index] == mujoco.mjtColorSpace.mjCOLORSPACE_SRGB:
        values = values.reshape(-1, channels).copy()
        values[:, :3] = _srgb_to_linear()[values[:, :3]]
    return values.reshape(1, height, width, channels)


def _srgb_to_linear() -> np.ndarray:
    encoded = np.arange(256) / 255
    linear = np.where(encoded <= 0.04045, encoded / 12.92, ((encoded + 0.055) / 1.055) ** 2.4)
    return (255 * linear).round().astype(np.uint8)


def _store_mipmap(pixels: np.ndarray, last_level: int, texels: np.ndarray) -> None:
    height, width, _ = pixels.shape
    rgba = Image.fromarray(pixels).convert("RGBA").tobytes()
    image = Image.frombuffer("RGBX", (width, height), rgba)  # Pillow would weigh RGBA's colours by their alpha
    for level in range(last_level + 1):
        level_texels = np.frombuffer(image.tobytes() if level else rgba, np.uint32)
        offset = level_offset(height * width, level)
        texels[offset : offset + len(level_texels)] = level_texels
        image = _halve(image)


def _halve(image: Image.Image) -> Image.Image:
    """Sample bilinearly at the centres of the new texels, as Mesa does. For even sides, that is the mean of four."""
    if image.width % 2 == 0 and image.height % 2 == 0:
        return image.reduce((2, 1)).reduce((1, 2))  # Mesa rounds after each direction too
    size = (max(1, image.width // 2), max(1, image.height // 2))
    halved = np.empty((size[1], size[0], 4), np.uint8)
    for channel, band in enumerate(image.split()):
        values = band.convert("F")  # Pillow would round bytes down
        values = values.transform(size, Image.Transform.EXTENT, (0, 0, *image.size), Image.Resampling.BILINEAR)
        halved[..., channel] = np.asarray(values).round()
    return Image.frombytes("RGBX", size, halved.tobytes())
