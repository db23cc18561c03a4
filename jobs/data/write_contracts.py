"""Writes the sample PDFs in contracts/, whose text is model-written. It needs fpdf2."""

from datetime import UTC, datetime
from pathlib import Path

from fpdf import FPDF

# Each file's pages.
CONTRACTS = {
    "cleaning": [
        "Cleaning agreement\n\nThe supplier is Brightwater Cleaning Ltd. It will clean the customer's "
        "offices on every working day, after they close.\n\nThe fee is 900 euros a month. "
        "Invoices are due within 30 days."
    ],
    "hosting": [
        "Hosting agreement\n\nThe supplier is Northgate Hosting GmbH. It will run the customer's web shop on "
        "its own servers, and keep a copy of the data in a second building.\n\nPlanned maintenance takes "
        "place at night, and is announced by email. Support answers in English and in German.",
        "Payment\n\nThe fee is 240 euros a month. It covers storage, traffic and support.\n\nThe customer "
        "owns its data, and can download all of it at any time while this agreement lasts.",
    ],
    "transport": [
        "Transport agreement\n\nThe supplier is Kestrel Freight BV. It will carry the customer's pallets "
        "from the warehouse to the harbour.\n\nThe fee is 65 euros a pallet. "
        "Damage must be reported on delivery."
    ],
}

if __name__ == "__main__":
    for name, pages in CONTRACTS.items():
        pdf = FPDF()
        pdf.set_creation_date(datetime(2026, 1, 1, tzinfo=UTC))  # so that each writing gives the same bytes
        pdf.set_font("Helvetica", size=11)
        for page in pages:
            pdf.add_page()
            pdf.multi_cell(0, 6, page, align="L")
        pdf.output(str(Path(__file__).with_name("contracts") / f"{name}.pdf"))
