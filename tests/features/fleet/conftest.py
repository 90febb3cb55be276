import pytest


@pytest.fixture(scope="package", autouse=True)
def own_config(tmp_path_factory):
    """Keeps the keys that a fleet makes on first use out of the user's folders."""
    folder = str(tmp_path_factory.mktemp("config"))
    with pytest.MonkeyPatch.context() as patch:
        for variable in ("XDG_CONFIG_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
            patch.setenv(variable, folder)
        yield
