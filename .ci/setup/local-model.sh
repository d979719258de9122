# Downloads and converts the default local model, unless the user's cache folder has it already.
uv run --all-extras python - <<'PYTHON'
from treadle.models.local.prepare import prepare
from treadle.models.local.source import locate

print("The local model is in", prepare(locate(None), lambda report: None))
PYTHON
