"""`CatalogueService` and `AdminService`."""

from collections.abc import Callable
from functools import partial

from ckv_models.errors import InputError
from ckv_server.control.swaps import Swapper
from ckv_server.errors import Busy
from ckv_server.handlers.access import Access
from ckv_server.handlers.endpoints import Endpoint
from ckv_server.handlers.parsing import Parser, check_reply
from ckv_server.scheduler.dispatch import SideThread
from ckv_server.scheduler.scheduler import Scheduler
from ckv_store.base import Store
from ckv_store.events import ItemUpdate
from ckv_store.items import unpack_vector
from collectivekv.v1 import admin_pb2, catalogue_pb2

_PATH_BYTES = 4096


class CatalogueService:
    descriptor = catalogue_pb2.DESCRIPTOR.services_by_name["CatalogueService"]

    def __init__(
        self,
        parser: Parser,
        writes: SideThread,
        scheduler: Scheduler,
        store: Store,
    ) -> None:
        self._parser, self._writes, self._scheduler, self._store = parser, writes, scheduler, store
        self.endpoints = {
            "UpdateItems": Endpoint(self._update_items, Access.CATALOGUE),
            "GetItems": Endpoint(self._get_items, Access.APP),
        }

    async def _update_items(
        self, request: catalogue_pb2.UpdateItemsRequest
    ) -> catalogue_pb2.UpdateItemsResponse:
        await self._writes.run(partial(self._apply, self._parser.item_updates(request)))
        return catalogue_pb2.UpdateItemsResponse()

    def _apply(self, updates: list[ItemUpdate]) -> None:
        if content := self._scheduler.model.bundle.content:
            content.check_vectors(updates)
        self._store.update_items(updates)
        for model in self._scheduler.models:
            model.catalogue.refresh()

    async def _get_items(self, request: catalogue_pb2.GetItemsRequest) -> catalogue_pb2.GetItemsResponse:
        model, reply = self._scheduler.model, catalogue_pb2.GetItemsResponse()
        for item_id in self._parser.item_ids(request):
            tags, hidden, title, vector = model.catalogue.listing(item_id)
            item = reply.items.add(item_id=item_id, tags=tags, hidden=hidden, title=title)
            item.known = item_id in model.catalogue.index
            item.vector.extend(unpack_vector(vector))
        check_reply(reply.ByteSize())
        return reply


class AdminService:
    descriptor = admin_pb2.DESCRIPTOR.services_by_name["AdminService"]

    def __init__(self, swaps: SideThread, swapper: Swapper) -> None:
        self._swaps, self._swapper = swaps, swapper
        self.endpoints = {
            "LoadModel": Endpoint(self._load_model, Access.ADMIN),
            "RollbackModel": Endpoint(self._rollback_model, Access.ADMIN),
            "PromoteCanary": Endpoint(self._promote_canary, Access.ADMIN),
            "DropCanary": Endpoint(self._drop_canary, Access.ADMIN),
            "GetModel": Endpoint(self._get_model, Access.ADMIN),
        }

    async def _load_model(self, request: admin_pb2.LoadModelRequest) -> admin_pb2.ModelStatus:
        if not 0 < len(request.path.encode()) <= _PATH_BYTES:
            raise InputError(f"path must have from 1 to {_PATH_BYTES} bytes")
        share = request.traffic_share if request.HasField("traffic_share") else 1.0
        if not 0 <= share <= 1:
            raise InputError(f"traffic_share is {share:g}; it must be from 0 to 1")
        return await self._swap(partial(self._swapper.load, request.path, share))

    async def _rollback_model(self, request: admin_pb2.RollbackModelRequest) -> admin_pb2.ModelStatus:
        return await self._swap(partial(self._swapper.roll_back, request.model_version, request.immediate))

    async def _promote_canary(self, request: admin_pb2.PromoteCanaryRequest) -> admin_pb2.ModelStatus:
        return await self._swap(partial(self._swapper.promote, request.model_version))

    async def _drop_canary(self, _: object) -> admin_pb2.ModelStatus:
        return await self._swap(self._swapper.drop_canary)

    async def _swap(self, work: Callable[[], list[str]]) -> admin_pb2.ModelStatus:
        if self._swaps.waiting:
            raise Busy("another swap is running")
        warnings = await self._swaps.run(work)
        status = await self._get_model(None)
        status.warnings.extend(warnings)
        return status

    async def _get_model(self, _: object) -> admin_pb2.ModelStatus:
        deployment = self._swapper.deployment
        status = admin_pb2.ModelStatus(
            model_version=deployment.current,
            previous_model_version=deployment.previous,
            encoder_version=self._swapper.encoder_version,
            canary_version=deployment.canary,
            canary_share=deployment.share,
        )
        served = deployment.current, deployment.canary
        for version in filter(None, dict.fromkeys((*served, deployment.previous))):
            score, coverage = self._swapper.scoreboard.score(version), self._swapper.coverage(version)
            if score.next_events or version in served:
                status.live_quality.add(
                    model_version=version,
                    recommended_items=coverage.distinct_items,
                    catalogue_items=coverage.catalogue_items,
                    **score._asdict(),
                )
        return status
