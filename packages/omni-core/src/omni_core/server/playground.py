"""The playground."""

from fastapi import APIRouter

router = APIRouter()
