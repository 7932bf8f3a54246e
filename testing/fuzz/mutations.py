"""Random damage, to bytes and to the structure of a state."""

import copy
import math

import numpy as np

_ODD_VALUES = (
    *(None, True, False, "", "text", "Normalizer", "float32", [], [[]], [None], {}, {"kind": "x"}),
    *(0, 1, -1, 2, 7, 2**31, 2**40, 2**63, 10**400, [2**20, 2**20], [0, 2**62], [1] * 70),
    *(0.5, -0.0, 1e300, math.inf, math.nan),
)
_OPCODES = (b"(", b"R", b"b", b"\x93", b"h\x01", b"0")
_ODD_BYTES = (b"\xff\xff\xff\x7f", b"\xff" * 8, b"\0" * 4, *_OPCODES)
_ODD_ITEMS = (0, 1, -1, 2, 3, 7, 8, 9, 2**31 - 1, 2**62, 1e300, math.inf, math.nan)
_DTYPES = ("?", "u1", "i4", "i8", "u8", "f2", "f4", "f8")


def damage_bytes(data, random):
    data = bytearray(data)
    for _ in range(random.choice((1, 1, 2, 5))):
        start = random.randrange(len(data) + 1)
        stop, other = start + random.choice((1, 2, 8, 50)), random.randrange(len(data) + 1)
        match random.randrange(7):
            case 0:
                del data[start:]
            case 1:
                del data[start:stop]
            case 2:
                data[start:start] = data[other : other + stop - start]
            case 3:
                odd = random.choice(_ODD_BYTES)
                data[start : start + len(odd)] = odd
            case _:
                data[start : start + 1] = random.randbytes(1)
    return bytes(data)


def damage_structure(state, random):
    """Return a copy in which an entry or two are missing, swapped, or of another kind or value."""
    state = copy.deepcopy(state)
    for _ in range(random.choice((1, 1, 1, 2, 3))):
        places = list(_places(state))
        if not places:
            break
        holder, key = random.choice(places)
        value, choice = holder[key], random.random()
        if choice < 0.08:
            del holder[key]
        elif choice < 0.16:
            other, other_key = random.choice(places)
            holder[key] = copy.deepcopy(other[other_key])
        elif choice < 0.85 and isinstance(value, np.ndarray):
            holder[key] = _damage_array(value, random)
        elif choice < 0.5 and type(value) is int:
            holder[key] = value + random.choice((-2, -1, 1, 2))
        else:
            holder[key] = copy.deepcopy(random.choice(_ODD_VALUES))
    return state


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield from [(value, key)] * (4 if isinstance(value[key], np.ndarray) else 1)
            yield from _places(value[key])


def _damage_array(array, random):
    match random.randrange(8):
        case 0:
            return array.astype(random.choice(_DTYPES))
        case 1:
            shape = [random.randrange(5) for _ in range(random.randrange(4))]
            return np.zeros(shape, array.dtype)
        case 2 if array.ndim:
            return np.concatenate([array, array], random.randrange(array.ndim))
        case 3 if array.ndim:
            return array[..., 1:]
    if array.size:
        value = random.choice(_ODD_ITEMS)
        array.flat[random.randrange(array.size)] = np.array(value).astype(array.dtype)
    return array
