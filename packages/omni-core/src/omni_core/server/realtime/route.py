"""The WebSocket route."""

from fastapi import APIRouter

router = APIRouter()
