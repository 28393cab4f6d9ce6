"""The files that lie beside data and are not data. A folder or a pattern leaves them out."""

import re
from collections.abc import Container

_BY_PRODUCT = re.compile(
    r"""
    [.].* | ~\$.* | .*~                                         # hidden, or an editor's
    | (README | LICEN[CS]E) ([-_] [A-Za-z-]+ (\d[.]\d)? ([.](md|txt))? | [.][A-Za-z-]+[.](md|txt))
    | (?i:
        (read_?me | licen[cs]es? | copying | notice | changelog | citation | contributing
         | manifest | checksums? | (md5|sha\d+)(sums?)?) ([.](md|txt|rst))?
        | dataset_infos?[.]json
        | _success | _(common_)?metadata | _(started|committed)_\d+ | _temporary | _delta_log
        | __macosx | __pycache__ | thumbs[.]db | desktop[.]ini
        | .*[.](md5|sha\d+|crc|sig|asc|lock|log|bak)
        | .*[.](py|sh|ipynb|ya?ml|toml|cff|bib|png|jpe?g|svg|gif)  # code, settings, figures
    )
    """,
    re.VERBOSE | re.DOTALL,
)


def is_by_product(name: str, neighbours: Container[str]) -> bool:
    """Whether a file or folder of this name, among these others, is to be left out."""
    if name == "state.json":
        return "dataset_info.json" in neighbours
    return bool(_BY_PRODUCT.fullmatch(name))
