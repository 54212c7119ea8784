"""An analytics assistant as a web application: `uvicorn examples.analytics.app:app`."""
