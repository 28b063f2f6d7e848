"""Reading a recorded dataset whole, to compare it with another."""

import h5py


def read_dataset(folder):
    content = {}
    for path in sorted(folder.glob("*.hdf5")):

        def add(name, item, path=path):
            content[path.name, name] = (dict(item.attrs), item[()] if isinstance(item, h5py.Dataset) else None)

        with h5py.File(path) as file:
            file.visititems(add)
    assert content
    return content
