"""The runner of `custom` runs."""

import inspect
from collections.abc import Iterator, Mapping
from numbers import Real

from annotationlib import Format

from porelab.core.context import RunContext
from porelab.core.errors import RunError
from porelab.core.runs import Run
from porelab.core.specs.custom import CustomSpec
from porelab.core.storage.store import Progress
from porelab.core.user_code.loading import load_user_code


def call_function(run: Run, context: RunContext) -> Iterator[Progress]:
    """Call the user's function that `run` names, and store its results as scalars.

    Pass `seed`, `device` and `parent` if it declares them. Raise `RunError` unless it returns a dict of numbers.
    """
    assert isinstance(run.spec, CustomSpec)
    yield Progress(step=0, steps=1, device=context.device)
    function = load_user_code(run.sources["function"])
    parent_directory = context.store.get_run_directory(run.parents[0]).path if run.parents else None
    available_arguments = {"seed": run.spec.seed, "device": context.device, "parent": parent_directory}
    # The default format evaluates annotations, whose names may be imported only under TYPE_CHECKING.
    declared_parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
    injected_arguments = {name: value for name, value in available_arguments.items() if name in declared_parameters}
    results = function(**injected_arguments, **run.spec.arguments)
    if not isinstance(results, Mapping) or not all(isinstance(value, Real) for value in results.values()):
        raise RunError(f"{run.spec.function} must return a dict of numbers, but returned {results!r:.200}.")
    context.run_directory.write_scalars((str(name), float(value), None) for name, value in results.items())
