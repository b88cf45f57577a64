"""Small changes to valid input, which reach further into a decoder than noise does."""

_EDGES = [
    number.to_bytes(size, signed=True)
    for size in (1, 2, 4)
    for number in (0, 1, 3, 4, 5, -1, -2, 2 ** (8 * size - 1) - 1, -(2 ** (8 * size - 1)))
]
_AWKWARD = [b"\xc3", "é".encode(), "中".encode(), b"\xed\xa0\x80", b"'", b'"', b"\\", b";", b"/*", b"--", b"$$", b"U&"]


def mutated_bytes(random, data):
    data = bytearray(data)
    for _ in range(random.choice((1, 1, 2, 4))):
        at, size = random.randint(0, len(data)), random.randint(1, 8)
        match random.randrange(7):
            case 0 if at < len(data):
                data[at] ^= 1 << random.randrange(8)
            case 1:
                edge = random.choice(_EDGES)
                data[at : at + len(edge)] = edge
            case 2:
                del data[at : at + size]
            case 3:
                del data[at:]
            case 4:
                data[at:at] = data[at : at + size]
            case 5:
                data[at:at] = random.choice(_AWKWARD)
            case _:
                data[at:at] = random.randbytes(size)
    return bytes(data)


def mutated_list(random, items, others):
    """With one item dropped, repeated or moved, or with one of `others` added or in its place."""
    items = list(items)
    at = random.randrange(len(items) or 1)
    match random.randrange(5):
        case 0:
            del items[at : at + 1]
        case 1:
            items[at:at] = items[at : at + 1]
        case 2 if items:
            items.insert(random.randrange(len(items)), items.pop(at))
        case 3:
            items.insert(at, random.choice(others))
        case _:
            items[at : at + 1] = [random.choice(others)]
    return items


def chunks(random, data):
    """As a network might deliver it."""
    cuts = sorted(random.randint(0, len(data)) for _ in range(random.randrange(6)))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]
