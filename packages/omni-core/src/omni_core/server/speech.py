"""Speech and voices."""

from fastapi import APIRouter

router = APIRouter()
