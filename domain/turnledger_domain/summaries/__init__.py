"""What a summarizer is given and gives back, and the plain one that needs no model."""

from turnledger_domain.summaries.plain import FALLBACK_HEADING, plain_summary
from turnledger_domain.summaries.request import Summarizer, Summary, SummaryRequest
from turnledger_domain.summaries.splitting import pieces

__all__ = ["FALLBACK_HEADING", "Summarizer", "Summary", "SummaryRequest", "pieces", "plain_summary"]
