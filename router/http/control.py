"""The routes that change a running cluster. The supervisor makes most of the changes."""

import time
from collections.abc import Callable
from typing import Annotated, Literal, TypeVar

from fastapi import APIRouter, Request, Response
from pydantic import ConfigDict, Field, TypeAdapter, ValidationError

from router import supervision
from router.errors import ApiError
from router.http.responses import json_response
from router.http.service import Service
from router.messages import ResetPrefixCache
from router.protocols.bodies.json_text import limit_values
from router.protocols.bodies.schemas import Object
from router.supervision import Done, PauseMode, Role

BodyT = TypeVar("BodyT", bound=Object)

_Count = Annotated[int, Field(ge=0, le=1024)] | None
_Name = Annotated[str, Field(min_length=1, max_length=256)]
_Path = Annotated[str, Field(min_length=1, max_length=4096)]
_MAX_VALUES = 64


class ScaleBody(Object):
    model_config = ConfigDict(extra="forbid")

    prefill: _Count = None
    decode: _Count = None
    both: _Count = None


class UnloadAdapterBody(Object):
    lora_name: _Name


class LoadAdapterBody(UnloadAdapterBody):
    lora_path: _Path
    load_inplace: bool = False


class UpdateWeightsBody(Object):
    model_path: _Path
    weight_version: _Name | None = None
    abort_all_requests: bool = False
    load_format: Literal["auto", "safetensors"] = "auto"
    keep_pause: Literal[False] = False


_EXAMPLES: dict[type[Object], str] = {
    ScaleBody: 'send counts, such as {"prefill": 2, "decode": 2}',
    LoadAdapterBody: 'send {"lora_name": NAME, "lora_path": FOLDER}',
    UnloadAdapterBody: 'send {"lora_name": NAME}',
    UpdateWeightsBody: 'send {"model_path": FOLDER, "weight_version": NAME}',
}


def create_routes(service: Service, status: Callable[[], object]) -> APIRouter:
    routes, fleet = APIRouter(), service.fleet

    @routes.post("/cluster/scale")
    async def scale_cluster(http: Request) -> Response:
        body = await _read(service, http, ScaleBody)
        counts = {role: count for role in Role if (count := getattr(body, role)) is not None}
        if not counts:
            raise ApiError(400, f"no count was given; {_EXAMPLES[ScaleBody]}")
        await _make(service, supervision.Scale(counts), "the cluster keeps its shape")
        return json_response(status())

    @routes.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        service.dispatcher.check_accepting()
        # By the clock, so that no earlier cluster has left pages of this epoch on a disk.
        fleet.cache_epoch = max(fleet.cache_epoch + 1, time.time_ns() // 1000)
        answers = await fleet.ask(ResetPrefixCache(fleet.cache_epoch))
        if silent := [name for name, answer in answers.items() if answer is None]:
            raise ApiError(503, f"{', '.join(silent)} did not answer in time; send this again")
        return json_response({"success": True})

    return routes


def adapter_routes(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.post("/v1/load_lora_adapter")
    async def load_adapter(http: Request) -> Response:
        body = await _read(service, http, LoadAdapterBody)
        if not service.worker_info.settings.get("enable_lora"):
            raise ApiError(400, "adapters need --enable-lora; start the server with it")
        change = supervision.LoadAdapter(body.lora_name, body.lora_path, body.load_inplace)
        await _make(service, change, "the adapter was not loaded")
        return json_response({"success": True})

    @routes.post("/v1/unload_lora_adapter")
    async def unload_adapter(http: Request) -> Response:
        name = (await _read(service, http, UnloadAdapterBody)).lora_name
        if name not in service.fleet.serving.adapters:
            raise ApiError(404, f"no adapter is named {name!r}", "lora_name", "model_not_found")
        if name == service.model.default_adapter:
            raise ApiError(
                400, f"{name!r} is the served model, which can only be replaced", "lora_name"
            )
        await _make(service, supervision.UnloadAdapter(name), "the adapter was not unloaded")
        return json_response({"success": True})

    return routes


def weight_routes(service: Service) -> APIRouter:
    routes = APIRouter()

    @routes.post("/update_weights_from_disk")
    async def update_weights(http: Request) -> Response:
        body = await _read(service, http, UpdateWeightsBody)
        mode = PauseMode.ABORT if body.abort_all_requests else PauseMode.WAIT
        change = supervision.UpdateWeights(body.model_path, body.weight_version, mode)
        await _make(service, change, "the update failed")
        version = service.fleet.serving.weight_version
        message = f"the weights are now those of version {version}"
        return json_response({"success": True, "message": message, "weight_version": version})

    @routes.post("/pause")
    async def pause(http: Request) -> Response:
        service.dispatcher.check_accepting()
        async with service.body_reader.read(http) as raw:
            if b"mode" in raw:
                raise ApiError(400, "the mode goes in the query, as in /pause?mode=keep", "mode")
        await _make(service, supervision.SetPause(_pause_mode(http)), "the pause failed")
        return json_response({"status": "paused"})

    @routes.post("/resume")
    async def resume() -> Response:
        await _make(service, supervision.SetPause(None), "the cluster stays paused")
        return json_response({"status": "resumed"})

    @routes.get("/is_paused")
    async def is_paused() -> Response:
        return json_response({"is_paused": service.fleet.serving.is_paused})

    return routes


async def _read(service: Service, http: Request, schema: type[BodyT]) -> BodyT:
    service.dispatcher.check_accepting()
    async with service.body_reader.read(http) as raw:
        try:
            with limit_values(_MAX_VALUES):
                return schema.parse(raw)
        except ApiError as error:
            raise ApiError(400, f"{str(error)[:200]}; {_EXAMPLES[schema]}") from None


async def _make(service: Service, change: supervision.Change, failure: str) -> None:
    done: Done = await service.supervisor.call(change) or Done("the cluster is stopping")
    if done.is_callers_fault:
        raise ApiError(400, done.error)
    if done.error:
        raise ApiError(503, f"{failure}, since {done.error}")


def _pause_mode(http: Request) -> PauseMode:
    """Read the query as vLLM does, where `wait_for_inflight_requests` is the older spelling."""
    query, older = http.query_params, "wait_for_inflight_requests"
    try:
        waits = TypeAdapter(bool).validate_python(query.get(older, False))
    except ValidationError:
        raise ApiError(400, f"{older} should be true or false", older) from None
    try:
        return PauseMode(query.get("mode", PauseMode.WAIT if waits else PauseMode.ABORT))
    except ValueError:
        raise ApiError(400, "mode should be wait, abort or keep", "mode") from None
