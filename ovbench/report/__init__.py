"""Turn an analysed result into what people read: a conclusion, tables, charts, a page and a workbook.

Start at `contents.py`, whose `Report` holds what a report says. `write.py` writes its files, `part.py` lists
what a pipeline or a feature can add to it, and `results.py` has the `Results` of the Python API.
"""
