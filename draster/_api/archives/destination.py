"""Decide what a job does at its target: make it, add it to a group, append to it or fill a part."""

from __future__ import annotations

import functools
import os
import uuid
import warnings
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from draster._api.archives import creating
from draster._api.archives.axes import warn_if_elsewhere
from draster._api.archives.incoming import Incoming
from draster._api.datasets.conventions import data_variables
from draster._api.storing.by_name import data_arrays
from draster._api.storing.contents import GroupAttrs, contents_of
from draster._expr.nodes import Expr
from draster._extras import is_instance
from draster._formats.protocol import Format
from draster._formats.registry import by_suffix, open_staging, store_format, target_format
from draster._io.folder import Folder, Location, StorageOptions, is_url, public_location
from draster._io.opening import open_folder
from draster._io.publishing.shared import SharedStaging
from draster._io.publishing.staging import Staging
from draster._storage.sink import LONE_NAME, ArraySpec, Writer
from draster._storage.source import digest

if TYPE_CHECKING:
    from draster._formats.in_place import ExistingStore, InPlaceWriter
    from draster.scheduling.planning.passes import Output

# Up to this size, a change in place is quicker to do again after a power cut than to journal.
_REDONE_BYTES = 2**26


class Change(NamedTuple):
    """A job that changes its target in place."""

    writer: Writer
    outputs: list[Output]
    staging: Staging
    overwrite: bool  # it drops whatever unfinished job it finds in its work folder
    merges: bool


class Destination:
    """Making one reads a little metadata, and writes nothing."""

    def __init__(
        self,
        target: Location,
        region: Any = None,
        append: Any = None,
        template: bool = False,
        overwrite: bool = False,
        sync: bool = True,
        storage_options: StorageOptions = None,
    ) -> None:
        given = {"region": region is not None, "append": append is not None, "template": template}
        if len(modes := [mode for mode in given if given[mode]]) > 1:
            raise ValueError(f"{modes[0]} and {modes[1]} cannot be given together")
        self.target, self.region, self.append, self.template = target, region, append, template
        self.overwrite, self.storage_options = overwrite, storage_options
        self._given: dict[str, Expr] = {}
        self._staging = functools.partial(
            open_staging, target, sync=sync, storage_options=storage_options
        )
        path = public_location(target)
        named = by_suffix(path)
        kind = named if named and region is None else store_format(path)
        self.store: ExistingStore | None = None
        if kind.open_existing:
            # Through any link, so that two names for one array find the same group.
            place = target if is_url(target) else os.path.realpath(path)
            folder = open_folder(place, sync=sync, storage_options=storage_options)
            self.store = kind.open_existing(folder)
        elif modes:
            raise ValueError(f"{modes[0]} needs a Zarr target, not one in the {kind.name} format")
        # Inside a group, a path needs no suffix.
        self.is_member = bool(self.store and self.store.in_group and not named)
        self.in_place = region is not None or bool(
            append is not None and self.store and self.store.exists()
        )

    @property
    def format(self) -> Format:
        """The format of a new target. Raises `ValueError` if its name tells none."""
        return store_format("") if self.is_member else target_format(self.target)

    def holds_one_array(self) -> bool:
        return not self.store.is_group if self.in_place and self.store else self.format.one_array

    def _is_raster(self) -> bool:
        """Tell whether a region is for the group that a lone GeoTIFF became."""
        if self.region is None or not self.store or not self.store.is_group:
            return False
        variables = {name: x.metadata for name, x in self.store.arrays.items()}
        is_alone = data_variables(variables) == [LONE_NAME]
        return is_alone and "grid_mapping" in variables[LONE_NAME].attrs

    def contents(self, x: Any) -> tuple[dict[str, Expr], GroupAttrs]:
        """Return the arrays to store, by name, and the attributes of their groups."""
        exprs, group_attrs = contents_of(x, packed=not self.in_place)
        labelled = is_instance(x, "xarray", "DataArray")
        if list(exprs) == [""] and self._is_raster():
            assert self.store is not None
            self.store = type(self.store)(self.store.folder.child(LONE_NAME))
        if self.holds_one_array() if self.in_place else self.is_member and labelled:
            data = (
                [n for n in exprs if n not in x.coords]
                if labelled
                else data_arrays(exprs, group_attrs)
            )
            if list(exprs) != [""] and len(data) != 1:
                raise ValueError(f"{public_location(self.target)} is one array, not a group")
            exprs, group_attrs = {"": exprs[data[0] if data else ""]}, {}
        self._given = exprs
        if not self.in_place and self.append is not None:
            exprs = creating.with_dimension(exprs, group_attrs, self.append)
        return exprs, group_attrs

    def staging(self) -> Staging:
        """Return the staging of a new target. An append never replaces one that has appeared."""
        replaces, store = self.overwrite and self.append is None, self.store
        # On an object store, what is there may be the chunks of a first append that was killed.
        on_disk = self.append is not None and store and not store.folder.remote
        if on_disk and store and store.folder.exists() and not store.exists():
            raise FileExistsError(
                f"{store.folder.location} exists, and is no Zarr array or group to append "
                "to: remove it, and the append makes one"
            )
        staging = self._staging(overwrite=replaces)
        # A job that was stopped as it replaced the store has left its claim, and no store.
        if store is None or not (
            store.in_group or (replaces and (store.exists() or store.jobs.exists()))
        ):
            return staging
        listing = functools.partial(store.publishing, staging.work)
        parts = {store.path: None}
        return SharedStaging(staging, store.jobs, parts, wait=False, publishing=listing)

    def zarr_format(self, asked: int | None) -> int | None:
        return self.store.version_of_new(asked) if self.store else asked

    def prepared(
        self, x: Any, exprs: dict[str, Expr], group_attrs: GroupAttrs
    ) -> tuple[dict[str, Expr], GroupAttrs]:
        """Return the contents of a new target, with what their place in it asks of them."""
        if len(exprs) > len(self._given) and (self.template or self.append is not None):
            raise ValueError(
                "later jobs would leave the lower levels of a pyramid out of date: fill or extend "
                "a plain .zarr, and copy that to the image when it is whole"
            )
        if self.store and self.store.in_group and list(exprs) == [""]:
            labelled = x if is_instance(x, "xarray", "DataArray") else None
            exprs = {"": creating.as_member(exprs[""], labelled, self.store)}
        if self.append is not None:
            return creating.with_origin(exprs, group_attrs, self.append, self._given)
        return creating.as_template(exprs, group_attrs) if self.template else exprs, group_attrs

    def specs(self, specs: dict[str, ArraySpec]) -> dict[str, ArraySpec]:
        return specs if self.append is None else creating.with_room(specs, self.append)

    def written(self, exprs: Mapping[str, Expr], group_attrs: GroupAttrs) -> Mapping[str, Expr]:
        """Return those arrays of a new target whose values are written."""
        left_out = creating.template_data(exprs, group_attrs) if self.template else ()
        return {name: expr for name, expr in exprs.items() if name not in left_out}

    def change(
        self,
        x: Any,
        exprs: Mapping[str, Expr],
        group_attrs: GroupAttrs,
        layout: Mapping[str, Any],
        memory: int | None,
    ) -> Change:
        """Plan an append or a region. `layout` holds the options for chunks and codecs."""
        store = self.store
        assert store is not None
        # The command that made an archive is run again to extend it, so an append ignores them.
        given = [name for name, value in layout.items() if value is not None]
        if given and self.region is not None:
            raise ValueError(
                f"{given[0]} cannot be given with region: the existing array decides it"
            )
        if store.is_committing():
            return self._waiting(store)
        if store.has_levels():
            problem = "changing a pyramid in place leaves its other levels out of date"
            if store.is_group or self.append is not None:
                raise ValueError(f"{problem}: change a plain .zarr, and copy that to the image")
            warnings.warn(f"{problem}: a copy with downsample builds them anew", stacklevel=2)
        try:
            new = Incoming(store, exprs, group_attrs, layout["keepbits"], memory)
            return self._region(x, new) if self.append is None else self._append(new, layout)
        except ValueError:
            if store.is_committing() or not store.is_current(store.arrays):
                return self._waiting(store)
            raise

    def _append(self, new: Incoming, layout: Mapping[str, Any]) -> Change:
        from draster._api.archives.appending import Append
        from draster._api.storing.maps import check_same_place
        from draster.scheduling.running.journal import Journal

        for name, x in new.exprs.items():
            check_same_place(x, new.targets[name], self.append)
        staging = self._staging(overwrite=True)
        # One work folder serves all appends, so that a second is refused while the first runs.
        work = self._work(staging.work, new)
        writer = new.store.writer(work)
        writer.options = layout["keepbits"]
        origin = functools.partial(creating.origin, self._given)
        outputs = Append(new, self.append, self.overwrite).outputs(writer, origin)
        # No reader has seen anything of an unfinished append, nor is a sealed job unfinished.
        drops = self.overwrite or not (found := Journal.load(work)) or found.sealed
        drops = drops or bool(writer.unfinished_append())
        shared = self._shared(staging, work, writer, new.labels_are_current)
        return Change(writer, outputs, shared, drops, merges=True)

    def _region(self, x: Any, new: Incoming) -> Change:
        from draster._api.archives import regions
        from draster.scheduling.running.journal import Journal

        store, staging = new.store, self._staging(overwrite=True)
        labelled = x if is_instance(x, "xarray", "DataArray") else None
        if store.is_group:
            boxes = regions.group_boxes(new, self.region)
        else:
            boxes = {"": regions.array_box(new, self.region, labelled)}
        for name, box in boxes.items():
            warn_if_elsewhere(new.label(name), store.arrays[name], new.exprs[name], box)
        work = store.jobs.child(digest(store.path, sorted(boxes.items()))[:16])
        # 0.1 kept a region's journal beside the array, where appends now keep theirs.
        is_beside = not store.is_group and Journal.load(staging.work)
        if is_beside and not store.writer(work).unfinished_append():
            work = staging.work
        writer = store.writer(work := self._work(work, new) if store.is_group else work)
        if store.is_group:
            outputs = regions.group_outputs(new, boxes, writer)
        else:
            converts = labelled is not None or bool(new.exprs[""].metadata.encoding.get("encoded"))
            outputs = regions.array_outputs(new, boxes[""], converts, writer)
        merges = any(output.box != boxes[output.name] for output in outputs)
        # Which of a group's arrays need writing depends on other jobs, so its reruns may differ.
        drops = self.overwrite or store.is_group

        def is_placed() -> bool:
            if store.is_group:
                return new.labels_are_current()
            return regions.array_box(new, self.region, labelled) == boxes[""]

        return Change(
            writer, outputs, self._shared(staging, work, writer, is_placed), drops, merges
        )

    def _work(self, work: Folder, new: Incoming) -> Folder:
        if work.remote or sum([expr.nbytes for expr in new.exprs.values()]) > _REDONE_BYTES:
            return work
        return open_folder(work.location, sync=False)

    def _shared(
        self, staging: Staging, work: Folder, writer: InPlaceWriter, is_placed: Callable[[], bool]
    ) -> Staging:
        """`is_placed` tells whether the labels hold, as the store may have been made anew."""
        assert self.store is not None
        changing = functools.partial(writer.changing, is_placed=is_placed)
        inner = staging.in_place(work, writer.folders)
        return SharedStaging(inner, self.store.jobs, writer.parts, changing=changing)

    def _waiting(self, store: ExistingStore) -> Change:
        """Return a job that waits for the metadata to settle, and then has itself planned again."""
        work = store.jobs.child(uuid.uuid4().hex[:16])
        writer = store.writer(work)
        shared = self._shared(self._staging(overwrite=True), work, writer, lambda: False)
        return Change(writer, [], shared, True, False)
