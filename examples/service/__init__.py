"""A chat service for many tenants. Read app.py and then agent.py. docs/serving.md explains both."""
