"""No module needs itself, not even for its types or from inside a function."""

import graphlib


def test_no_import_goes_in_a_circle():
    import grimp

    graph = grimp.build_graph("ovbench", exclude_type_checking_imports=False, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports) > 300
