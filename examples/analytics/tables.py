"""Tables from the files that Excel saves, and tables on their way back to it."""

import csv
import io
import re
import zipfile

import chardet
import openpyxl
import pandas as pd

MOST_UNPACKED_BYTES = 200_000_000
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "cp1250", "cp1251", "cp1252", "cp932"]
FORMULA = r"^(?=[=+\-@\t\r])"  # how a text starts that a spreadsheet would run
# A number, by its decimal mark. A leading zero or a sixteenth digit makes it a code, and so text.
NUMBER = {
    ".": re.compile(r"[+-]?(0|[1-9]\d{0,14}|[1-9]\d{0,2}(,\d{3}){1,4})(\.\d+)?([eE][+-]\d+)?"),
    ",": re.compile(r"[+-]?(0|[1-9]\d{0,14}|[1-9]\d{0,2}([.\s]\d{3}){1,4})(,\d+)?([eE][+-]\d+)?"),
}


def read_table(data):
    """The table in a file. A `ValueError` says why there is none."""
    if data.startswith(b"PK\x03\x04"):
        return with_header(sheet_rows(data)).infer_objects()
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise ValueError("it is an .xls file, or has a password; save it as .xlsx or CSV")
    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=ENCODINGS)[
        "encoding"
    ]
    if not encoding:
        raise ValueError("it is neither text nor an .xlsx file")
    text = data.decode(encoding, "replace").removeprefix("\ufeff")
    # Among the old code pages a guess is often wrong, so only one for Western Europe is believed.
    if "\ufffd" in text or not (
        "utf" in encoding.lower() or text == data.decode("cp1252", "replace")
    ):
        raise ValueError("its encoding is unclear; save it as CSV UTF-8, or as .xlsx")
    stated = re.match(r"sep=(.)\r?\n", text)
    text = text[stated.end() :] if stated else text
    delimiter = stated[1] if stated else max(";\t,", key=lambda mark: fit_of(text, mark))
    return with_numbers(with_header(csv_rows(text, delimiter)), delimiter)


def sheet_rows(data):
    try:
        if (
            sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(data)).filelist)
            > MOST_UNPACKED_BYTES
        ):
            raise ValueError(f"it unpacks to more than {MOST_UNPACKED_BYTES:,} bytes")
        book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
        sheets = [rows for sheet in book if any(map(filled, rows := list(sheet.values)))]
    except (zipfile.BadZipFile, LookupError, SyntaxError, OSError) as error:
        raise ValueError(f"it is a damaged .xlsx file, or another kind of zip ({error})") from None
    if len(sheets) > 1:
        raise ValueError(f"it has {len(sheets)} sheets; save the one that you want by itself")
    return sheets[0] if sheets else []


def csv_rows(text, delimiter):
    try:
        return list(csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True))
    except csv.Error as error:
        raise ValueError(f"its quotes do not pair up ({error})") from None


def fit_of(text, delimiter):
    """How many of the first lines this delimiter cuts alike, beneath a header of words."""
    rows = list(csv.reader(text[:50_000].splitlines(), delimiter=delimiter))
    header = next((row for row in rows if len(row) > 1), None)
    if not header or (has_data(header) and header is not rows[0]):  # as with one column of 1,50
        return 0
    return sum(len(row) == len(header) for row in rows)


def has_data(row):
    """Whether a row has a cell that starts as a number or a date does, and so may be no header."""
    cells = (str(cell).strip() for cell in row if cell is not None)
    return any(
        re.match(r"[-+(]?\d", cell) and not re.fullmatch(r"(19|20)\d\d", cell) for cell in cells
    )


def filled(row):
    return sum(cell not in (None, "") for cell in row)


def with_header(rows):
    """A frame of the rows beneath the header. A title above it is left out, as are empty rows."""
    numbered = [(number, row) for number, row in enumerate(rows, start=1) if filled(row)]
    if not numbered:
        raise ValueError("it is empty")
    # A title has only its first cell. Then comes a row of several words, or else it is the header.
    start = next((n for n, (_, row) in enumerate(numbered) if filled(row[1:])), 0)
    if any(has_data(row) for _, row in numbered[1 : start + 1]) and not has_data(numbered[0][1]):
        start = 0
    (number, header), *body = numbered[start:]
    if filled(header) == 2 and body and filled(body[0][1]) > 2:
        raise ValueError(f"row {number} is neither a title nor a whole header; remove or fill it")
    for number, row in body:
        if filled(row[len(header) :]):
            raise ValueError(f"row {number} has more cells than the header")
    names = []
    for place, cell in enumerate(header, start=1):
        name = f"column {place}" if cell in (None, "") else str(cell).strip()
        names.append(f"{name} {place}" if name in names else name)
    if len(set(names)) < len(names):
        raise ValueError("several columns have the same name")
    cells = [[*row, *[None] * len(names)][: len(names)] for _, row in body]
    return pd.DataFrame(
        [[None if c == "" else c for c in row] for row in cells], columns=names, dtype=object
    )


def with_numbers(table, delimiter):
    """Turn each column of numbers into numbers. The whole file has one decimal mark."""
    fits = {
        name: [
            mark
            for mark, form in NUMBER.items()
            if all(map(form.fullmatch, column.dropna().str.strip()))
        ]
        for name, column in table.items()
    }
    shown = {marks[0] for marks in fits.values() if len(marks) == 1}
    shown |= {{";": ",", ",": "."}[delimiter]} if delimiter in ";," else set()
    usual = shown.pop() if len(shown) == 1 else None  # unless the signs contradict each other
    for name, marks in fits.items():
        column = table[name].str.strip()
        if len(marks) == 2 and not usual and column.str.contains("[.,]").any():
            raise ValueError(f"the numbers in {name!r} could have a decimal point or a comma")
        if marks:
            mark = marks[0] if len(marks) == 1 else usual or "."
            digits = column.str.replace(rf"[^\d{mark}eE+-]", "", regex=True)
            table[name] = pd.to_numeric(digits.str.replace(",", "."))
    return table.infer_objects()


def with_labels(table):
    """A plain table, whose row labels are columns. Mere row numbers are left out."""
    table = pd.DataFrame(table)
    if any(table.index.names) or not pd.api.types.is_integer_dtype(table.index):
        table = table.reset_index(allow_duplicates=True)
    flat = (name if isinstance(name, tuple) else (name,) for name in table.columns)
    return table.set_axis([" ".join(map(str, parts)).strip() for parts in flat], axis=1)


def as_csv(table):
    def as_text(value):
        return re.sub(FORMULA, "'", value) if isinstance(value, str) else value

    return "\ufeff" + with_labels(table).map(as_text).rename(columns=as_text).to_csv(index=False)
