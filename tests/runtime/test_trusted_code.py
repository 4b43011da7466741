import pytest

from caabench.errors import InputError
from caabench.runtime.user_code import mark_code_trusted, require_trusted_code


@pytest.mark.parametrize("spec", ["plugins", "package.models:build"])
def test_a_module_name_is_trusted_only_in_its_working_directory(spec, tmp_path, monkeypatch):
    mark_code_trusted(spec)
    require_trusted_code(spec, "model")
    (tmp_path / "foreign").mkdir()
    monkeypatch.chdir(tmp_path / "foreign")
    with pytest.raises(InputError, match="not named"):
        require_trusted_code(spec, "model")
