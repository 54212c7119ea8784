"""Real work for each library: cells, parted by ---, and an expression that uses what they left."""

from attrs import frozen


@frozen
class Trial:
    work: str
    result: str


ROWS = "{'k': [n % 7 for n in range(60_000)], 'v': [n / 8 for n in range(60_000)]}"
POINTS = "import numpy as np; x = np.random.default_rng(0).normal(size=(600, 4))\n"

TRIALS = {
    "numpy": Trial(f"{POINTS}m = x @ x.T", "round(float(np.linalg.eigvalsh(m)[-1]), 4)"),
    "pandas": Trial(
        f"import pandas as pd; pd.DataFrame({ROWS}).to_csv('a.csv'); df = pd.read_csv('a.csv')",
        "df.groupby('k').v.sum().tolist()",
    ),
    "pyarrow": Trial(
        "import pyarrow as pa, pyarrow.parquet as pq\n"
        f"pq.write_table(pa.table({ROWS}), 'a.parquet'); table = pq.read_table('a.parquet')",
        "table.group_by('k').aggregate([('v', 'sum')]).sort_by('k')['v_sum'].to_pylist()",
    ),
    "polars": Trial(
        "import polars as pl; n = pl.int_range(600_000, eager=True)\n"
        "pl.DataFrame({'k': n % 7, 'v': n}).write_csv('a.csv'); df = pl.read_csv('a.csv')",
        "df.group_by('k').agg(pl.col('v').sum()).sort('k')['v'].to_list()",
    ),
    "duckdb": Trial(
        "import duckdb\n"
        "duckdb.sql(\"copy (select range % 7 k, range v from range(600000)) to 'a.parquet'\")\n"
        "totals = duckdb.sql(\"select k, sum(v) s from 'a.parquet' group by k\").df()",
        "duckdb.sql('select max(s) from totals').fetchall()[0][0]",
    ),
    "sqlite3": Trial(
        "import sqlite3; file = sqlite3.connect('a.db'); file.execute('create table t(n)')\n"
        "file.executemany('insert into t values (?)', zip(range(9999))); file.commit()\n"
        "db = sqlite3.connect(':memory:'); file.backup(db)",
        "[c.execute('select sum(n) from t').fetchone() for c in (db, sqlite3.connect('a.db'))]",
    ),
    "scipy": Trial(
        f"{POINTS}from scipy import optimize, sparse, spatial\n"
        "tree, m = spatial.KDTree(x), sparse.csr_array(x > 1)\n"
        "best = optimize.minimize(optimize.rosen, x[0])",
        "[int(tree.query(best.x, workers=2)[1]), int((m.T @ m).sum())]",
    ),
    "scikit-learn": Trial(
        f"{POINTS}from sklearn import cluster, ensemble, model_selection\n"
        "groups = cluster.KMeans(2, random_state=0).fit(x)\n"
        "forest = ensemble.RandomForestClassifier(10, random_state=0)",
        "model_selection.cross_val_score(forest, x, groups.predict(x), n_jobs=2).tolist()",
    ),
    "statsmodels": Trial(
        f"{POINTS}import statsmodels.api as sm; fit = sm.OLS(x[:, 0], x[:, 1:]).fit()",
        "fit.predict(x[:2, 1:]).round(6).tolist()",
    ),
    "numba": Trial(
        "import numba\n@numba.njit(parallel=True)\ndef total(n):\n    s = 0\n"
        "    for i in numba.prange(n): s += i % 7\n    return s\ntotal(10)",
        "total(10**6)",
    ),
    "torch": Trial(
        "import torch; torch.manual_seed(0); x = torch.randn(600, 600)\n"
        "net = torch.nn.Linear(600, 50); step = torch.optim.SGD(net.parameters(), 0.1)\n"
        "net(x).square().mean().backward(); step.step()\n"
        "large = torch.ones(1000, 1000); row = large[0]\n---\nrow.zero_()",
        "[round(net(x @ x).mean().item(), 3), step.param_groups[0]['params'][0] is net.weight,"
        " round(net.bias.grad.sum().item(), 4), large.sum().item()]",
    ),
    "matplotlib": Trial(
        "import zlib, matplotlib.pyplot as plt\n"
        "figure, axes = plt.subplots(); axes.plot([1, 3, 2]); figure.savefig('a.png')",
        "figure.savefig('b.rgba') or zlib.crc32(open('b.rgba', 'rb').read())",
    ),
    "seaborn": Trial(
        f"{POINTS}import seaborn; axes = seaborn.histplot(x[:, 0], kde=True)",
        "axes.figure.savefig('a.svg') or [int(bar.get_height()) for bar in axes.patches]",
    ),
    "plotly": Trial(
        "import plotly.express as px\n"
        "figure = px.scatter(px.data.iris(), 'sepal_width', 'species')",
        "figure.write_html('a.html') or len(figure.to_json())",
    ),
    "Pillow": Trial(
        "import zlib; from PIL import Image\n"
        "Image.effect_mandelbrot((600, 600), (-2, -1, 1, 1), 99).save('a.png')\n"
        "image = Image.open('a.png')",
        "zlib.crc32(image.tobytes())",
    ),
    "OpenCV": Trial(
        f"{POINTS}import cv2; cv2.imwrite('a.png', cv2.resize(abs(x) * 60, (900, 900)))\n"
        "image = cv2.GaussianBlur(cv2.imread('a.png'), (9, 9), 0)",
        "int(cv2.Canny(image, 20, 60).sum())",
    ),
    "openpyxl": Trial(
        "import openpyxl; new = openpyxl.Workbook()\n"
        "for n in range(999): new.active.append([n, n * n])\n"
        "new.save('a.xlsx'); book = openpyxl.load_workbook('a.xlsx')",
        "sum(row[1] for row in book.active.values)",
    ),
    "lxml": Trial(
        "from lxml import etree; root = etree.fromstring('<a>' + '<b n=\"2\"/>' * 999 + '</a>')\n"
        "last, tree = root[-1], root.getroottree(); last.set('n', '5')",
        "[root.xpath('sum(//b/@n)'), last.getparent() is root, tree.getroot() is root]",
    ),
    "pypdf": Trial(
        "import matplotlib.pyplot as plt, pypdf\n"
        "plt.title('Quarterly sales'); plt.savefig('a.pdf')\n"
        "reader = pypdf.PdfReader('a.pdf')",
        "reader.pages[0].extract_text()[-15:]",
    ),
    "sympy": Trial(
        "import sympy; t = sympy.Symbol('t'); area = sympy.integrate(t * sympy.sin(t), t)",
        "str(sympy.simplify(area.diff(t)))",
    ),
    "psutil": Trial(
        "import psutil; memory = psutil.Process().memory_info()",
        "[memory.rss > 0, psutil.cpu_count(), psutil.virtual_memory().total]",
    ),
}
