"""Labels that follow from a text's intent. These tables are model-labelled.

The intents themselves are those of Banking77 (PolyAI) and CLINC150 (Larson et al.).
"""

_CARDS = """
card_arrival card_linking card_delivery_estimate card_not_working lost_or_stolen_card
contactless_not_working getting_virtual_card card_acceptance get_physical_card visa_or_mastercard
disposable_card_limits compromised_card atm_support declined_cash_withdrawal declined_card_payment
card_swallowed getting_spare_card order_physical_card virtual_card_not_working
get_disposable_virtual_card activate_my_card card_about_to_expire
"""
_ACCOUNT = """
age_limit pin_blocked edit_personal_details why_verify_identity unable_to_verify_identity
passcode_forgotten lost_or_stolen_phone terminate_account verify_source_of_funds change_pin
verify_my_identity country_support
"""
# Theft, fraud, or money about to be lost.
_RIGHT_NOW = """
lost_or_stolen_card compromised_card lost_or_stolen_phone card_swallowed cancel_transfer
card_payment_not_recognised direct_debit_payment_not_recognised cash_withdrawal_not_recognised
report_fraud report_lost_card freeze_account
"""
# Something has failed, is stuck, or looks wrong.
_TODAY = """
card_arrival card_payment_wrong_exchange_rate extra_charge_on_statement pending_cash_withdrawal
card_not_working pin_blocked contactless_not_working pending_top_up wrong_amount_of_cash_received
card_payment_fee_charged transfer_not_received_by_recipient top_up_reverted
balance_not_updated_after_cheque_or_cash_deposit unable_to_verify_identity passcode_forgotten
declined_cash_withdrawal pending_card_payment request_refund declined_transfer Refund_not_showing_up
declined_card_payment pending_transfer transaction_charged_twice reverted_card_payment?
beneficiary_not_allowed transfer_fee_charged failed_transfer virtual_card_not_working
wrong_exchange_rate_for_cash_withdrawal top_up_failed balance_not_updated_after_bank_transfer
cash_withdrawal_charge account_blocked damaged_card card_declined lost_luggage jump_start
"""
_MONEY_BACK = "request_refund Refund_not_showing_up transaction_charged_twice"

TEAM = dict.fromkeys(_CARDS.split(), "cards") | dict.fromkeys(_ACCOUNT.split(), "account")
URGENCY = dict.fromkeys(_TODAY.split(), 1) | dict.fromkeys(_RIGHT_NOW.split(), 2)
MONEY_BACK = frozenset(_MONEY_BACK.split())
