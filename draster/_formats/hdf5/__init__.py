"""HDF5 and NetCDF 4, through h5py. Its modules import h5py, so import them on first use."""
