"""Cache keys identify a built-in method, decoder or task class by its `cache_id`."""

import pkgutil
from collections import Counter
from importlib import import_module

import pytest

import cale_bench
from cale_bench import Decoder, Method
from cale_bench.core.component import get_code_version, is_user_class
from cale_bench.methods.cale import Amplify
from cale_bench.tasks.base import Task

BASE_CLASSES = Method, Decoder, Task


@pytest.fixture(scope="module", autouse=True)
def import_all_modules():
    for module in pkgutil.walk_packages(cale_bench.__path__, "cale_bench."):
        if not module.name.endswith("__main__"):
            import_module(module.name)


def collect_built_in_classes(base_class):
    """Return `base_class` and all of its built-in descendants."""
    subclasses = [subclass for subclass in base_class.__subclasses__() if not is_user_class(subclass)]
    return {base_class}.union(*map(collect_built_in_classes, subclasses))


@pytest.mark.parametrize("base_class", BASE_CLASSES)
def test_every_built_in_class_declares_a_cache_id(base_class):
    classes = collect_built_in_classes(base_class)
    assert [cls for cls in classes if not isinstance(vars(cls).get("cache_id"), str)] == []


@pytest.mark.parametrize("base_class", BASE_CLASSES)
def test_cache_ids_are_unique_within_a_component_type(base_class):
    counts = Counter(cls.cache_id for cls in collect_built_in_classes(base_class))
    assert [cache_id for cache_id, count in counts.items() if count > 1] == []


def test_code_versions_are_unique_across_component_types():
    classes = set().union(*map(collect_built_in_classes, BASE_CLASSES))
    assert len({tuple(get_code_version(cls)) for cls in classes}) == len(classes)


def test_code_version_uses_the_cache_id_of_a_built_in_class(monkeypatch):
    monkeypatch.setattr(Amplify, "cache_id", "Other")
    uncached_version = get_code_version.__wrapped__(Amplify)
    assert [cache_id for cache_id, _ in uncached_version] == ["Other", "LayerMethod", "Method"]


def test_code_version_uses_the_name_of_a_user_class():
    class UserMethod(Amplify):
        cache_id = "Ignored"

    assert get_code_version(UserMethod)[0][0] == "UserMethod"
