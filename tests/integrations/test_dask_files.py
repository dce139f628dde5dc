import os
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import dask
import dask.array
import numpy
import pytest
import xarray
import zarr
from dask.utils import SerializableLock
from numpy.testing import assert_array_equal

from scaler import ConfigurationError

VALUES = numpy.arange(1.0, 2401.0).reshape(120, 20)

requires_h5py = pytest.mark.skipif(not find_spec("h5py"), reason="h5py is not installed")
each_engine = pytest.mark.parametrize("engine", ["netcdf4", "scipy", pytest.param("h5netcdf", marks=requires_h5py)])
each_compute_mode = pytest.mark.parametrize("compute", [True, False], ids=["eager", "delayed"])
each_chunk_size = pytest.mark.parametrize("row_count", [10, 120], ids=["many chunks", "one chunk"])

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


@pytest.fixture(autouse=True)
def _use_cluster(client):
    with dask.config.set(scheduler=client):
        yield


def create_source(row_count=10):
    return dask.array.from_array(VALUES - 1, chunks=(row_count, 20)) + 1


def create_dataset(row_count=10):
    source = create_source(row_count)
    variables = {"temperature": (("time", "station"), source), "total": ("time", source.sum(axis=1))}
    return xarray.Dataset(variables, coords={"time": numpy.arange(120.0)})


def finish_write(result, compute):
    if not compute:
        result.compute()


def assert_dataset_equal(path, engine, expected=None):
    expected = create_dataset() if expected is None else expected
    xarray.testing.assert_equal(xarray.load_dataset(path, engine=engine), expected.compute(scheduler="sync"))


@each_engine
@each_compute_mode
@each_chunk_size
def test_to_netcdf_replaces_a_file(tmp_path, engine, compute, row_count):
    path = tmp_path / "output.nc"
    xarray.Dataset({"old": 1}).to_netcdf(path, engine=engine)
    finish_write(create_dataset(row_count).to_netcdf(path, engine=engine, compute=compute), compute)
    assert_dataset_equal(path, engine)


@each_engine
def test_to_netcdf_appends_a_variable_and_returns_bytes(tmp_path, engine):
    dataset, path = create_dataset(), tmp_path / "output.nc"
    dataset[["temperature"]].to_netcdf(path, engine=engine)
    dataset[["total"]].to_netcdf(path, engine=engine, mode="a")
    assert_dataset_equal(path, engine)
    assert_dataset_equal(dataset.to_netcdf(engine=engine), engine)


@each_engine
def test_a_file_that_workers_have_read_can_be_replaced_and_read_again(tmp_path, engine):
    input_path, output_path = tmp_path / "input.nc", tmp_path / "output.nc"
    for offset in range(3):
        (create_dataset() + offset).to_netcdf(input_path, engine=engine)
        with xarray.open_dataset(input_path, engine=engine, chunks={"time": 10}) as dataset:
            (dataset - offset).to_netcdf(output_path, engine=engine)
        assert_dataset_equal(output_path, engine)


@each_engine
@each_compute_mode
def test_save_mfdataset(tmp_path, engine, compute):
    datasets, paths = [create_dataset(), create_dataset(40) * 2], [tmp_path / "first.nc", tmp_path / "second.nc"]
    finish_write(xarray.save_mfdataset(datasets, paths, engine=engine, compute=compute), compute)
    for dataset, path in zip(datasets, paths, strict=True):
        assert_dataset_equal(path, engine, dataset)


@each_compute_mode
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_to_zarr_writes_appends_and_updates_a_region(tmp_path, compute, zarr_format):
    dataset, options = create_dataset(), {"compute": compute, "zarr_format": zarr_format}
    finish_write((dataset.isel(time=slice(60)) * 0).to_zarr(tmp_path, mode="w", **options), compute)
    finish_write(dataset.isel(time=slice(60, None)).to_zarr(tmp_path, append_dim="time", **options), compute)
    finish_write(dataset.isel(time=slice(60)).to_zarr(tmp_path, region="auto", **options), compute)
    assert_dataset_equal(tmp_path, "zarr")


@each_chunk_size
@pytest.mark.parametrize("is_shared", [True, False], ids=["shared path", "path of the client only"])
def test_to_zarr_and_to_npy_stack(tmp_path, monkeypatch, row_count, is_shared):
    monkeypatch.chdir(tmp_path)  # the workers have another working directory, so a relative path is not shared
    prefix = f"{tmp_path}/" if is_shared else ""
    create_source(row_count).to_zarr(f"{prefix}array.zarr")
    dask.array.to_npy_stack(f"{prefix}stack", create_source(row_count))
    assert_array_equal(zarr.open_array("array.zarr")[:], VALUES)
    assert_array_equal(dask.array.from_npy_stack("stack").compute(scheduler="sync"), VALUES)


def test_workers_write_to_a_shared_zarr_store(tmp_path, monkeypatch):
    target = zarr.create_array(tmp_path, shape=VALUES.shape, chunks=(10, 20), dtype=float)
    monkeypatch.delattr(zarr.Array, "__setitem__")  # in the client only
    dask.array.store(create_source(), target)
    assert_array_equal(target[:], VALUES)


@requires_h5py
def test_to_hdf5(tmp_path):
    import h5py

    dask.array.to_hdf5(tmp_path / "output.h5", {"/first": create_source(), "/second": create_source(120) * 2})
    with h5py.File(tmp_path / "output.h5") as file:
        assert_array_equal(file["first"][:] + file["second"][:], 3 * VALUES)


@pytest.mark.parametrize("create_lock", [SerializableLock, threading.Lock])
def test_two_computes_that_share_a_lock_lose_no_write(tmp_path, create_lock):
    target, lock = zarr.create_array(tmp_path, shape=(240, 20), chunks=(240, 20), dtype=float), create_lock()

    def store_rows(start):
        dask.array.store(create_source(5), target, regions=(slice(start, start + 120), slice(None)), lock=lock)

    with ThreadPoolExecutor() as executor:
        list(executor.map(store_rows, [0, 120]))
    assert_array_equal(target[:], numpy.vstack([VALUES, VALUES]))


@each_chunk_size
@each_compute_mode
@pytest.mark.parametrize("target_type", ["memmap", "memmap view", "zarr", "delayed zarr"])
def test_store_returns_the_stored_values(tmp_path, target_type, compute, row_count):
    if "memmap" in target_type:
        array = numpy.memmap(tmp_path / "output", float, "w+", shape=VALUES.shape)
        target = numpy.asarray(array) if "view" in target_type else array
    else:
        array = zarr.create_array(tmp_path, shape=VALUES.shape, chunks=(60, 20), dtype=float)
        target = dask.delayed(zarr.open_array)(tmp_path) if "delayed" in target_type else array
    stored = dask.array.store(create_source(row_count), target, return_stored=True, compute=compute)
    assert_array_equal((stored + 1).compute(), VALUES + 1)
    assert_array_equal(array[:], VALUES)


@pytest.mark.parametrize("target_type", ["array", "delayed array", "copy-on-write memmap", "zarr", "fsspec"])
def test_an_in_memory_target_is_refused_before_any_write(tmp_path, target_type):
    file_target = numpy.memmap(tmp_path / "output", float, "w+", shape=VALUES.shape)
    memory_target = {
        "array": lambda: numpy.zeros(VALUES.shape),
        "delayed array": lambda: dask.delayed(numpy.zeros)(VALUES.shape),
        "copy-on-write memmap": lambda: numpy.memmap(tmp_path / "output", float, "c", shape=VALUES.shape),
        "zarr": lambda: zarr.zeros(VALUES.shape),
        "fsspec": lambda: zarr.create_array(f"memory://{tmp_path}", shape=VALUES.shape, dtype=float),
    }[target_type]()
    with pytest.raises(ConfigurationError, match="memory of the client"):
        dask.array.store([create_source(), create_source() * 2], [file_target, memory_target])
    assert not file_target.any()


def test_a_custom_target_is_written_in_the_client_from_chunks_of_the_workers():
    class Target:
        def __init__(self):
            self.process_ids = []

        def __setitem__(self, index, chunk):
            self.process_ids.extend(chunk)

    target = Target()
    source = dask.array.zeros(50, chunks=1).map_blocks(lambda chunk: chunk + os.getpid())
    dask.array.store(source, target)
    assert len(target.process_ids) == 50
    assert os.getpid() not in target.process_ids


def test_a_failed_chunk_is_raised_and_cancels_the_rest(client, tmp_path):
    source = create_source().map_blocks(lambda chunk: 1 // 0, meta=VALUES)
    with pytest.raises(ZeroDivisionError):
        dask.array.store(source, numpy.memmap(tmp_path / "output", float, "w+", shape=VALUES.shape))
    assert "0 unfinished" in repr(client)
