"""What happens to files on a bad day."""

from pathlib import Path

from hypothesis import strategies as st


def zero_bytes(path):
    """Change some bytes in the last half of a file, and not its size."""
    content = bytearray(Path(path).read_bytes())
    start = next(index for index in range(len(content) * 3 // 4, 0, -1) if content[index])
    content[start : start + 4] = bytes(len(content[start : start + 4]))
    Path(path).write_bytes(content)


def edit_text(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | st.sampled_from(["..", "/"])
JSON_VALUES = st.recursive(_SCALARS, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=4)


def mutate(data, value):
    """Return a copy of a JSON value with one part of it replaced or removed. `data` is hypothesis's."""
    if not value or not isinstance(value, dict | list) or data.draw(st.integers(0, 5)) == 5:
        return data.draw(JSON_VALUES)
    key = data.draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
    changed = value.copy()
    if data.draw(st.integers(0, 4)) == 4:
        del changed[key]
    else:
        changed[key] = mutate(data, value[key])
    return changed
