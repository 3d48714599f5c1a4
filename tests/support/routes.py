"""The paths of the API's routes, by method."""

from finback.server.routes import api_routes

GET_ROUTES = [route.path for route in api_routes() if route.method == "GET"]
POST_ROUTES = [route.path for route in api_routes() if route.method == "POST"]
