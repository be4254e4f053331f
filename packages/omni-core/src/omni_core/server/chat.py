"""Chat completions."""

from fastapi import APIRouter

router = APIRouter()
