"""Image generations and edits."""

from fastapi import APIRouter

router = APIRouter()
