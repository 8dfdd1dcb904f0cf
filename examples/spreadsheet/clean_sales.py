# /// script
# dependencies = ["pandas", "openpyxl", "matplotlib"]
# ///
# In this folder, with no scientific package installed:
#
#     cellbus run clean_sales.py --autonomy full
#     cellbus replay last
#
# The sheet's figures are made up.

# %% Load the sheet, which has a title above its header
import pandas as pd

sales = pd.read_excel(copy_in("sales.xlsx"), header=2)
print(f"{len(sales)} rows")

# %% Clean it
sales.columns = sales.columns.str.strip().str.lower()
sales = sales.dropna(subset="order").drop_duplicates("order")
sales["region"] = sales["region"].str.strip().str.title()
sales["amount"] = pd.to_numeric(sales["amount"].astype(str).str.replace(",", ""))
display(sales.head(3))

# %% A mistake: no interrupt can stop this, so it is killed  limit_s=1 may_fail=true
sales = None
sum(range(10**12))

# %% The cleaned sheet is still there
totals = sales.groupby("region")["amount"].sum()
totals.plot.bar(title="Sales by region", rot=0).figure.savefig("sales_by_region.png")
sales.to_excel("sales_clean.xlsx", index=False)
copy_out("sales_by_region.png")
copy_out("sales_clean.xlsx")
totals.to_dict()
